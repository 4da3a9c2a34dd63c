"""Scheduling, running and sampling: token ids in, token ids out."""
