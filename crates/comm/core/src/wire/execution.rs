use std::sync::Arc;

use super::blocks::Blocks;
use super::body::Body;
use super::context::{Context, Start};
use super::handshake::Handshake;
use super::links::{LinkError, Links, Poster};
use crate::Rank;
use crate::plan::Plan;

/// Runs any plan on any links. A group keeps one and starts it again for each collective, so that
/// the steady state allocates nothing.
pub struct Execution {
    context: Context,
    stage: Stage,
    handshake: Handshake,
    body: Body,
}

/// How a run ended. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The outputs are written.
    Done,
    /// Fingerprints differed, or a rank dissented. No frame of the run is left on any link.
    Dissent,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Handshake,
    Body,
    Draining,
}

impl Execution {
    /// Creates an executor whose bodies move `segment_len` bytes at a time: a multiple of 8, up to
    /// a frame's 1 MiB.
    pub fn new(members: Arc<[Rank]>, segment_len: usize, start: Start) -> Self {
        Self {
            context: Context { members, start, poster: Poster::default() },
            stage: Stage::Handshake,
            handshake: Handshake::default(),
            body: Body::new(segment_len),
        }
    }

    /// Gets ready for another run.
    #[inline(always)]
    pub fn restart(&mut self, start: Start) {
        (self.context.start, self.stage) = (start, Stage::Handshake);
        self.context.poster.clear();
        self.handshake.restart();
    }

    /// Does what can be done now. Every call of one run gets the same plan and blocks.
    pub fn advance(
        &mut self,
        plan: &Plan,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<Option<Outcome>, LinkError> {
        let Self { context, stage, handshake, body } = self;
        if *stage == Stage::Handshake
            && handshake.advance(context, &plan.handshake, blocks, links)?
        {
            let no_body = plan.body.sends.is_empty() && plan.body.writes.is_empty();
            if context.start.dissent || no_body || blocks.longest() < plan.body.shortest {
                *stage = Stage::Draining;
            } else {
                body.restart(&plan.body, blocks, context.members.len());
                *stage = Stage::Body;
            }
        }
        if *stage == Stage::Body && body.advance(context, &plan.body, blocks, links)? {
            *stage = Stage::Draining;
        }
        let done = context.poster.flush(links)? && *stage == Stage::Draining;
        Ok(done.then_some(if context.start.dissent { Outcome::Dissent } else { Outcome::Done }))
    }

    /// Ends a run that is not done, and leaves the links fit for other operations.
    pub fn abandon(&mut self, plan: &Plan, blocks: &Blocks, links: &mut Links) {
        self.body.abandon(&self.context, &plan.body, blocks, links);
    }
}
