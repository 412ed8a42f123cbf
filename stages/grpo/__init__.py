"""Group relative policy optimization (GRPO), with the loss from TRL's trainer."""
