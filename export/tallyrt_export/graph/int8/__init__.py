"""Calibrating and quantizing a stage to int8."""
