"""The white-box attack (`--ceiling`): APGD with the model's own gradients. torch is imported only when it runs."""
