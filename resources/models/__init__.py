"""These are the back ends of language and vision models: labellers give vectors, and chat models give words."""
