"""ONNX operators in torch, for the convolutional networks and transformers that classify images.

Each function takes its node's inputs by position, and its attributes by the names in https://onnx.ai/onnx/operators.
Many attributes became inputs in later opsets, so such a parameter may be passed either way.
"""
