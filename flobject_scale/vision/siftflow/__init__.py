"""SIFT Flow (Liu, Yuen, Torralba, Sivic and Freeman, 2008): dense correspondence between different scenes."""
