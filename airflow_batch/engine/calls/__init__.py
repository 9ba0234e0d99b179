"""How stages call their components: on threads or an event loop, paced, timed and retried."""
