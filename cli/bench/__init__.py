"""warmgate bench"""
