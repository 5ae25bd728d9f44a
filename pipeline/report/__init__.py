"""What a run measured, its verdict, and the forms that they are shown in."""
