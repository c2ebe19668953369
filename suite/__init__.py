"""Healthy and broken training runs, on which the findings are chosen and judged."""
