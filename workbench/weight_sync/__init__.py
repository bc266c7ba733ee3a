"""Weight updates from an RL trainer: the senders, the checks of what they send, and our own quantizer."""
