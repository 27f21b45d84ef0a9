"""The controller, and the other Ray drivers: plan, doctor and down."""
