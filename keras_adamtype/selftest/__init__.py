"""`keras-adamtype selftest`: are the optimizers right on this device?"""
