"""Craftline's web servers are the label server, the local pages, and the guards in front of the two UIs."""
