"""An HTTP emulator of the OpenAI APIs in which a function plays the model."""
