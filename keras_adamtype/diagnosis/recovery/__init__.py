"""What going back needs: when a run has blown up, where to, and what to change."""
