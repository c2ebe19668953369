"""What the monitor and the probe share: their life cycle and their pace."""
