"""The load plan: every stored tensor's role, how modules fuse, and each rank's slices. No weight is read."""
