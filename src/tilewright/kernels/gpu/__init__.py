"""GPU templates and default schedules."""
