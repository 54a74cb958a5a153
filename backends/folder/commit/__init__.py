"""How a commit becomes renames (`planner`), and how those survive a crash (`journal`). `SessionDir` makes them."""
