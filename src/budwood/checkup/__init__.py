"""`budwood check`: is a fine-tune whole, live, able to stop, and prompted as it was trained?"""
