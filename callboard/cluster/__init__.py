"""Where actors live: starting or joining Ray, links between actors, restarts and scaling."""
