"""What a user declares: agents, teams, models, tools and limits."""
