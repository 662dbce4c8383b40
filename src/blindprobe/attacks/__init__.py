"""Black-box attacks: generators that yield candidate images and receive an `Outcome` for each."""
