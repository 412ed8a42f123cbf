"""What RL stages share: rollouts, advantages, policy losses, KL control and monitors."""
