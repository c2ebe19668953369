"""Logs the convergence terms and says what they mean."""
