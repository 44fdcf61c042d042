"""Checks what a program asks for, and turns it into specs."""
