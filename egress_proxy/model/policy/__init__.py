"""What the administrator allows: the policy file, the address guard and the upstream proxy."""
