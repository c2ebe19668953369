"""`ConvergenceMonitor`: what it watches, when it logs, and its charts."""
