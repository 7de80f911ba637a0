//! Applies a model's chat template, and finds the answers in the result.
//!
//! Few templates mark the answers, and some change earlier turns when a later one is added. So a conversation is
//! rendered once more with a mark on each side of every answer.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use minijinja::{Environment, Error, ErrorKind, context};

use super::records::Message;

/// Unicode keeps it free for such uses.
const MARK: char = '\u{fdd0}';

pub(super) struct Template(Environment<'static>);

impl Template {
    /// `tokens` are the special ones, under names such as `bos_token`.
    pub(super) fn new(source: &str, tokens: Vec<(String, String)>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        tokens.into_iter().for_each(|(name, token)| environment.add_global(name, token));
        // `transformers` has a tag of its own around answers, which writes nothing.
        let mut source = source.to_owned();
        for end in [" %}", " -%}"] {
            source = source.replace(&format!(" endgeneration{end}"), &format!(" endif{end}"));
            source = source.replace(&format!(" generation{end}"), &format!(" if true{end}"));
        }
        environment
            .add_template_owned("chat", source)
            .context("cannot use the model's chat template")?;
        Ok(Self(environment))
    }

    /// The text of `messages`, and the bytes of each answer in it from message `first_counted` on.
    pub(super) fn apply(
        &self,
        messages: &[Message],
        first_counted: usize,
    ) -> Result<(String, Vec<Range<usize>>)> {
        let mut marked = messages.to_vec();
        let answers =
            Vec::from_iter((first_counted..messages.len()).filter(|&at| messages[at].is_answer()));
        for &at in &answers {
            // Within the white space, which a template may trim.
            let content = &mut marked[at].content;
            content.insert(content.trim_end().len(), MARK);
            content.insert(content.len() - content.trim_start().len(), MARK);
        }
        let (text, marked) = (self.render(messages, false)?, self.render(&marked, false)?);
        for (message, number) in messages.iter().zip(1..).filter(|(it, _)| !it.is_answer()) {
            ensure!(
                text.contains(message.content.trim()),
                "the model's chat template drops message {number}, whose `role` is {:?}",
                message.role
            );
        }
        let places = Vec::from_iter(
            marked
                .match_indices(MARK)
                .zip(0..)
                .map(|((at, _), before)| at - before * MARK.len_utf8()),
        );
        ensure!(
            places.len() == 2 * answers.len() && marked.replace(MARK, "") == text,
            "the model's chat template rewrites an answer, so its tokens cannot be found. Give this one as `text`"
        );
        // The model must also write what the template puts between its prompt and the answer, such as an empty thought.
        let answer = |(at, &[start, end]): (usize, &[usize; 2])| {
            let prompt = self.render(&messages[..at], true).ok();
            prompt.filter(|it| text[..start].starts_with(it)).map_or(start, |it| it.len())..end
        };
        let answers = answers.into_iter().zip(places.as_chunks().0).map(answer).collect();
        Ok((text, answers))
    }

    fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let variables = context! { messages, add_generation_prompt };
        self.0
            .get_template("chat")?
            .render(variables)
            .context("the model's chat template refuses it")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answers(template: &str, turns: &[&str]) -> Result<Vec<String>> {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages =
            Vec::from_iter(roles.zip(turns).map(|(role, content)| Message::new(role, content)));
        let (text, places) = Template::new(template, vec![("eos_token".into(), "</s>".into())])?
            .apply(&messages, 0)?;
        Ok(places
            .into_iter()
            .map(|place| format!("{}|{}", place.start, &text[place.clone()]))
            .collect())
    }

    #[test]
    fn answers_are_found_where_the_template_has_put_them_even_if_a_question_has_the_same_words() {
        let template = "{% for m in messages %}\n  {%- generation -%} <{{ m.content.strip() }}{{ eos_token }}{% endgeneration %}{% endfor %}{{ '<' if add_generation_prompt }}";
        assert_eq!(answers(template, &["ja", " ja\n", "é", ""]).unwrap(), ["8|ja", "22|"]);
    }

    #[test]
    fn an_answer_starts_where_the_prompt_for_it_ends() {
        let template = "{% for m in messages %}<{{ '()' if m.role == 'assistant' }}{{ m.content }}>{% endfor %}\
                        {{ '<' if add_generation_prompt }}";
        assert_eq!(answers(template, &["a", "b"]).unwrap(), ["4|()b"]);
    }

    #[test]
    fn a_template_that_refuses_drops_or_rewrites_is_an_error() {
        let error = |template| format!("{:#}", answers(template, &["a", "b;c"]).unwrap_err());
        assert!(
            error("{{ raise_exception('roles must alternate') }}").contains("roles must alternate")
        );
        assert!(error("{{ messages[1].content }}").contains("drops message 1"));
        assert!(error("a{{ messages[1].content.split(';')[-1] }}").contains("rewrites an answer"));
    }
}
