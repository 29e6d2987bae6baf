"""How an on-policy algorithm fills its rollout buffer."""
