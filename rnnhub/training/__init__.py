"""Training code that all tasks share: the base LightningModule and DataModule, preprocessing and callbacks."""
