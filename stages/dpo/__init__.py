"""Direct preference optimization (DPO), with the loss from TRL's trainer."""
