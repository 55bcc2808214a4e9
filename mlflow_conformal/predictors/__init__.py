"""The conformal classifier and regressor, composed of the packages above."""
