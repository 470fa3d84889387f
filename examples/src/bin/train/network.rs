//! A network with one hidden layer, on the CPU. `gradient.cu` does the same on a GPU.

pub const DIGITS: u32 = 1797;
const PIXELS: usize = 64;
const HIDDEN: usize = 32;
const CLASSES: usize = 10;
/// Each layer is a row for each output, which ends with its bias.
const FIRST_LAYER: usize = HIDDEN * (PIXELS + 1);
pub const WEIGHTS: usize = FIRST_LAYER + CLASSES * (HIDDEN + 1);

pub struct Digits {
    pub pixels: Vec<f32>,
    pub labels: Vec<u32>,
}

impl Digits {
    pub fn load() -> Self {
        let set = smartcore::dataset::digits::load_dataset();
        Self {
            pixels: set.data.iter().map(|ink| ink / 16.0).collect(),
            labels: set.target.iter().map(|&label| label as u32).collect(),
        }
    }

    fn get(&self, row: u32) -> (&[f32], usize) {
        (&self.pixels[row as usize * PIXELS..][..PIXELS], self.labels[row as usize] as usize)
    }
}

pub fn initial_weights(seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..WEIGHTS).map(|_| (rng.f32() - 0.5) * 0.4).collect()
}

fn layer<'a>(weights: &'a [f32], inputs: &'a [f32]) -> impl Iterator<Item = f32> + 'a {
    weights
        .chunks(inputs.len() + 1)
        .map(|row| row.iter().zip(inputs.iter().chain(&[1.0])).map(|(weight, input)| weight * input).sum())
}

/// The hidden layer's outputs, and each class's probability.
fn forward(weights: &[f32], pixels: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let hidden: Vec<f32> = layer(&weights[..FIRST_LAYER], pixels).map(f32::tanh).collect();
    let odds: Vec<f32> = layer(&weights[FIRST_LAYER..], &hidden).map(f32::exp).collect();
    let total: f32 = odds.iter().sum();
    (hidden, odds.iter().map(|odds| odds / total).collect())
}

fn accumulate(sums: &mut [f32], inputs: &[f32], errors: impl Iterator<Item = f32>) {
    for (row, error) in sums.chunks_mut(inputs.len() + 1).zip(errors) {
        row.iter_mut().zip(inputs.iter().chain(&[1.0])).for_each(|(sum, input)| *sum += error * input);
    }
}

/// The gradient, and after it the loss, each summed over `rows`.
pub fn gradient(weights: &[f32], digits: &Digits, rows: &[u32]) -> Vec<f32> {
    let mut sums = vec![0.0; WEIGHTS + 1];
    for (pixels, label) in rows.iter().map(|&row| digits.get(row)) {
        let (hidden, mut errors) = forward(weights, pixels);
        sums[WEIGHTS] -= errors[label].ln();
        errors[label] -= 1.0;
        let passed_back = |unit: usize| {
            weights[FIRST_LAYER..]
                .chunks(HIDDEN + 1)
                .zip(&errors)
                .map(|(row, error)| row[unit] * error)
                .sum::<f32>()
        };
        accumulate(
            &mut sums[..FIRST_LAYER],
            pixels,
            (0..HIDDEN).map(|unit| passed_back(unit) * (1.0 - hidden[unit].powi(2))),
        );
        accumulate(&mut sums[FIRST_LAYER..WEIGHTS], &hidden, errors.iter().copied());
    }
    sums
}

/// The mean loss and the share of right answers.
pub fn test(weights: &[f32], digits: &Digits, rows: &[u32]) -> (f64, f64) {
    let (mut loss, mut right) = (0.0, 0.0);
    for (pixels, label) in rows.iter().map(|&row| digits.get(row)) {
        let (_, chances) = forward(weights, pixels);
        loss -= f64::from(chances[label].ln());
        right += f64::from(chances.iter().all(|chance| *chance <= chances[label]));
    }
    (loss / rows.len() as f64, right / rows.len() as f64)
}
