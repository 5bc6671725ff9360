"""What every other part uses. It knows nothing of remotes or HTTP."""
