"""An agent's private log of one conversation or assignment, and the view that its model is shown."""
