"""Tables and pictures of a layout, for the engine and the planner alike."""
