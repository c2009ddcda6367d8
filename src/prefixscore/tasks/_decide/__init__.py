"""Typed decisions: questions, prompts, the candidate-set head, its files, and fitting one."""
