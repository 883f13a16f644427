millrace_library(report base)
millrace_embed(report kPicturesScript pictures.js)
millrace_embed(report kPicturesStyle pictures.css)
