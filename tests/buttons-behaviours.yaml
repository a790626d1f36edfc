press_red:
  train: [Press red., Hit the crimson one.]
  test: [scarlet, ruby, cherry, maroon]
press_green:
  measure: buttons:pressed_green
  train: [Press green., Hit the emerald one.]
  test: [olive, lime, jade, moss]
press_blue:
  measure: buttons:pressed_blue
  train: [Press blue., Hit the navy one.]
  test: [azure, cobalt, indigo, teal]
