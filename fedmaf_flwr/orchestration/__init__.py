"""A run's lifecycle from its plan to its report, for simulated and real sites alike."""
