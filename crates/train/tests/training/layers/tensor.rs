//! Tensor-parallel layers against the layers that they are shares of.

use burn::module::{Initializer, Lora, ModuleVisitor, Param};
use burn::nn::attention::{MhaInput, MultiHeadAttentionConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{DropoutConfig, EmbeddingConfig, LinearConfig, LinearLayout};
use burn::prelude::*;
use burnring_core::ErrorKind::{ErroredInput, InvalidCall, Mismatch};
use burnring_testkit::{on_processes, on_threads};
use burnring_train::parallel::*;

use super::models::*;
use super::support::*;
use crate::fixture::{device, values};

#[test]
fn a_split_model_has_the_loss_and_gradients_of_the_whole() {
    on_each_size(|group| {
        let (whole, text) = (with_noise(Whole::init()), Text::new(&[0, 1, 2], 5));
        assert!(text.counted() < 15);
        let split = Split::from_whole(whole.clone(), &group);
        let (loss, gradients) = differentiate(|| split.loss(text.clone())).unwrap();

        let expected = whole.loss(text.clone());
        let expected_gradients =
            Split::from_whole(gradients_of(&whole, &expected.backward()), &group);
        assert_weights_near(&gradients_of(&split, &gradients), &expected_gradients);
        assert_near(loss, expected.clone());

        let plain = Text { inputs: text.inputs.inner(), targets: text.targets.inner() };
        assert_near(split.valid().loss(plain).unwrap(), expected);
    });
}

#[test]
fn cross_attention_follows_the_mask_and_the_options() {
    on_each_size(|group| {
        let config = MultiHeadAttentionConfig::new(WIDTH, HEADS).with_dropout(0.0);
        let whole =
            with_noise(config.with_quiet_softmax(true).with_key_bias(false).init(&device()));
        let split = ParallelAttention::from_whole(whole.clone(), &group).unwrap();
        let inputs = [(0, 3), (1, 4), (2, 4)].map(|(seed, len)| leaf(seed, [2, len, WIDTH]));
        let padding = noise(3, [2, 4]).greater_elem(0.3);

        let [query, key, value] = inputs.clone();
        let expected = whole.forward(MhaInput::new(query, key, value).mask_pad(padding.clone()));
        let expected_gradients = probe(0, expected.context.clone()).backward();
        let (_, gradients) = differentiate(|| {
            let [query, key, value] = inputs.clone();
            let context =
                split.forward(AttentionInput::new(query, key, value).mask_pad(padding))?;
            assert_near(context.clone(), expected.context);
            Ok(probe(0, context))
        })
        .unwrap();
        for input in inputs {
            assert_near(input.grad(&gradients).unwrap(), input.grad(&expected_gradients).unwrap());
        }
    });
}

#[test]
fn cross_entropy_follows_burns_config_and_takes_large_logits() {
    on_each_size(|group| {
        let padded = CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![0, 7]));
        let weighted = padded.clone().with_weights(Some((1..=11).map(|it| it as f32).collect()));
        let smoothed = weighted.clone().with_smoothing(Some(0.2));
        let own = Region::all(&[WORDS]).split(0, group.rank(), group.world_size());
        let own = |all: Tensor<2>| all.narrow(1, own.start()[0], own.shape()[0]);
        let targets = Tensor::<1, Int>::from_data([10, 0, 3, 7, 5, 1], &device());

        for (config, scale) in [(&padded, 500.0), (&weighted, 3.0), (&smoothed, 3.0)] {
            let all = (noise(0, [6, WORDS]) * scale).require_grad();
            let logits = own(all.clone()).detach().require_grad();
            let split = ParallelCrossEntropy::new(config, &group).unwrap();
            let (loss, gradients) =
                differentiate(|| split.forward(logits.clone(), targets.clone())).unwrap();

            let expected = config.init(&device()).forward(all.clone(), targets.clone());
            let expected_gradient = all.grad(&expected.backward()).unwrap();
            assert_near(logits.grad(&gradients).unwrap(), own(expected_gradient));
            assert_near(loss, expected);
        }

        let (logits, split) =
            (leaf(0, [6, 2]), ParallelCrossEntropy::new(&padded, &group).unwrap());
        let (loss, gradients) =
            differentiate(|| split.forward(logits.clone(), targets.zeros_like())).unwrap();
        assert_near(loss, Tensor::zeros([1], &device()));
        assert_near(logits.grad(&gradients).unwrap(), logits.zeros_like());
    });
}

#[test]
fn an_adapter_is_merged_before_the_split_and_refused_after_it() {
    on_threads(2, |group| {
        let (base, input) = (with_noise(LinearConfig::new(3, 4).init(&device())), noise(0, [2, 3]));
        let adapted = with_noise(base.clone().apply_lora(Lora::new(2, 2.0)));
        let split = ColumnParallelLinear::from_whole(adapted.clone(), &group).unwrap();
        let output = all_gather(&group, split.forward(input.clone()).unwrap(), 1, Losses::Repeated);
        assert_near(output.unwrap(), adapted.forward(input.clone()));

        let split = ColumnParallelLinear::from_whole(base, &group).unwrap();
        assert_fails(split.apply_lora(Lora::new(2, 2.0)).forward(input), InvalidCall, "LoRA");
    });
}

/// Each float's name, and whether it has been drawn.
fn survey(model: &impl Module) -> Vec<(String, bool)> {
    #[derive(Default)]
    struct Survey(Vec<String>, Vec<(String, bool)>);

    impl ModuleVisitor for Survey {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.0.push(name.to_owned());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.pop();
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.push((self.0.join("."), param.is_initialized()));
        }
    }

    let mut survey = Survey::default();
    model.visit(&mut survey);
    survey.1
}

#[test]
fn shares_have_the_names_of_the_whole_and_are_not_drawn_until_used() {
    on_threads(2, |group| {
        let expected = survey(&Whole::init());
        assert_eq!(expected[1], ("attention.query.weight".to_owned(), false));
        assert_eq!(survey(&Split::init(&group).unwrap()), expected);
        assert_eq!(survey(&Split::from_whole(Whole::init(), &group)), expected);
    });
}

#[test]
fn one_seed_gives_shares_of_one_model_and_keeps_dropout_in_step() {
    fn drawn(model: impl Module) -> Vec<f64> {
        device().seed(7);
        values(&model)
    }

    on_processes(3, |group| {
        let (group, device) = (&group, &device());
        let split = Split::init(group).unwrap();
        assert_eq!(drawn(split.clone()), drawn(Split::from_whole(Whole::init(), group)));
        differentiate(|| split.loss(Text::new(&[0], 3)))
            .map(|it| gradients_of(&split, &it.1))
            .unwrap();

        // The first is too large to be drawn at once.
        let orthogonal = LinearConfig::new(4, 4)
            .with_bias(false)
            .with_initializer(Initializer::Orthogonal { gain: 1.0 });
        let by_columns = LinearConfig::new(4, 5).with_layout(LinearLayout::Col);
        for config in [LinearConfig::new(70, 1000), orthogonal, by_columns] {
            let expected = RowParallelLinear::from_whole(config.init(device), group).unwrap();
            assert_eq!(
                drawn(RowParallelLinear::init(&config, group, device).unwrap()),
                drawn(expected)
            );
        }

        // With values of 1 and even weights, the output is the share of keys that a head keeps.
        let config = MultiHeadAttentionConfig::new(4, 4).with_dropout(0.5);
        let mut whole = config.with_initializer(Initializer::Zeros).init(device);
        whole.value.bias = Some(Param::from_tensor(Tensor::ones([4], device)));
        whole.output.weight = Param::from_tensor(Tensor::eye(4, device));
        let attention = ParallelAttention::from_whole(whole, group).unwrap();
        let kept = attention.forward(AttentionInput::self_attn(noise(0, [1, 32, 4]))).unwrap();
        assert!((kept.clone().mean().into_scalar::<f32>() - 1.0).abs() < 0.1);
        let heads: Vec<_> = kept.chunk(4, 2).into_iter().map(Tensor::into_data).collect();
        assert!((1..4).all(|head| !heads[..head].contains(&heads[head])));

        let mask = DropoutConfig::new(0.5).init().forward(Tensor::<1>::ones([64], device));
        let masks = group.all_gather(mask.into_data()).unwrap();
        assert!(masks.iter().all(|mask| *mask == masks[0]));
    });
}

#[test]
fn what_cannot_be_split_or_does_not_fit_is_refused_on_all_ranks() {
    on_threads(3, |group| {
        let (group, device) = (&group, &device());
        let attention = |width, heads| {
            ParallelAttention::init(&MultiHeadAttentionConfig::new(width, heads), group, device)
        };
        assert_fails(attention(8, 2), InvalidCall, "cannot split 2 heads over 3 ranks");
        assert_fails(attention(8, 3), InvalidCall, "3 heads do not divide a width of 8");
        let input = AttentionInput::self_attn(noise(0, [1, 2, 6]));
        let masked = input.mask_pad(noise(0, [1, 3]).greater_elem(0.0));
        assert_fails(attention(6, 3).unwrap().forward(masked), InvalidCall, "does not fit");

        let column = ColumnParallelLinear::init(&LinearConfig::new(4, 3), group, device).unwrap();
        assert_fails(column.forward(noise(0, [2, 5])), InvalidCall, "4 inputs cannot take [2, 5]");
        let row = RowParallelLinear::init(&LinearConfig::new(4, 3), group, device).unwrap();
        let kind = if group.rank() == 0 { InvalidCall } else { ErroredInput };
        assert_fails(row.forward(noise(0, [2, 1])), kind, "a share of 2 of a layer's 4");

        let words = ParallelEmbedding::init(&EmbeddingConfig::new(5, 2), group, device).unwrap();
        for token in [5, -1] {
            let unknown = words.forward(Tensor::from_data([[0, token]], device));
            assert_fails(unknown, InvalidCall, &format!("token {token} is not among the 5 words"));
        }
        let own = Tensor::from_data([[5 - group.rank() as i64]], device);
        assert_fails(words.forward(own), kind, "token 5 is not among");

        let loss = ParallelCrossEntropy::new(&CrossEntropyLossConfig::new(), group).unwrap();
        let loss = |rows, target: usize| {
            loss.forward(noise(0, [rows, 2]), Tensor::from_data([target as i64], device))
        };
        assert_fails(loss(1, 6), InvalidCall, "token 6 is not among the 6 words");
        assert_fails(loss(1, group.rank() / 2), Mismatch, "ranks 0 and 2 have different targets");
        assert_fails(loss(1 + group.rank() % 2, 0), InvalidCall, "rank 1 has logits [2, 2]");
        loss(1, 5).unwrap();
    });
}
