"""The base classes of every task's model, and the backbone, encoder and decoder that they share."""
