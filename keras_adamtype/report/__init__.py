"""What `keras-adamtype report` prints and draws. Loads no back end."""
