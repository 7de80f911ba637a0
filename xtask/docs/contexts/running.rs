let mut state: Vec<f32> = given();
