"""budwood"""
