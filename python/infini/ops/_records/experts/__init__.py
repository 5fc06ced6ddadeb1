"""Routing tokens to experts, and joining their results."""
