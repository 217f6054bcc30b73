"""Where an agent's next step comes from. A model is one driver."""
