"""Gathers what backends want to know about their layers' inputs."""
