"""Tiny random models of many architectures, taken through the default passes."""
