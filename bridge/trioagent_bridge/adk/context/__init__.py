"""These modules give ADK's code the context, session and services that its runner would."""
