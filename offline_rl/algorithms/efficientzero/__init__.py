"""Sampled EfficientZero (Ye et al. 2021; Hubert et al. 2021): a tree search in a learned model teaches the policy."""
