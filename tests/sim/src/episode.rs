//! One episode: a job is placed, runs its program under faults until nothing more happens, and shuts down.

use std::time::Duration;

use crate::check::check;
use crate::context::Context;
use crate::driver::{Driver, World, schedule_program};
use crate::event::{Event, UserEvent};
use crate::faults::Faults;
use crate::head::want_groups;
use crate::outsiders::Outsiders;
use crate::rivals::Rivals;
use crate::scenario::{GROUP, JOB, Scenario, draw_demand};

/// A serving group always has a timer, to look for stragglers. It is idle when its timers have led to nothing for
/// this long, which is more than any timeout or pause.
const IDLE_AFTER: Duration = Duration::from_secs(30);

/// Far more than any episode needs that is going to end.
const MOST_STEPS: usize = 2_000_000;

struct Episode<'a> {
    world: World<'a>,
    driver: Driver,
    rivals: Rivals,
    outsiders: Outsiders,
    faults: Faults,
    is_placed: bool,
}

/// Panics on a violation.
pub fn run_episode(mut cx: Context<'_>) {
    let scenario = Scenario::draw(&mut cx);
    cx.trace(format_args!("{scenario:?}"));
    let mut episode = Episode {
        driver: Driver::new(&scenario),
        rivals: Rivals::schedule(&mut cx, scenario),
        outsiders: Outsiders::default(),
        faults: Faults::draw(&mut cx),
        world: World::new(cx, scenario),
        is_placed: false,
    };
    let world = &mut episode.world;
    let demand = draw_demand(&mut world.cx, GROUP, scenario.world_size());
    world.head.ask(&mut world.cx, JOB, want_groups(vec![demand]), scenario.placement_timeout);
    for node in 0..scenario.nodes {
        world.add_node(node == 0 && scenario.has_local_node);
    }
    // The shutdown comes only after this, since it would end a call that is stuck, and so hide it.
    episode.run_until_idle();
    episode.world.cx.after(Duration::ZERO, Event::User(UserEvent::Close));
    episode.run_until_idle();
    episode.driver.forget_files();
    let payloads = episode.world.cx.payloads.alive();
    check!(NoLeak, payloads == 0, "{payloads} payloads are still held after the shutdown");
    episode.world.head.close(&mut episode.world.cx, JOB);
    episode.run_until_idle();
    episode.world.head.check_all_returned(&episode.world.cx);
    episode.world.cx.end_episode();
}

impl Episode<'_> {
    fn run_until_idle(&mut self) {
        let mut last_event = self.world.cx.now();
        for steps in 1.. {
            check!(Ends, steps < MOST_STEPS, "the episode does not come to rest");
            let World { cx, head, .. } = &mut self.world;
            let horizon = cx.next_event_time().unwrap_or(last_event + IDLE_AFTER);
            let group_timer = self.driver.next_timeout().unwrap_or(Duration::MAX);
            let head_timer = head.next_timeout().unwrap_or(Duration::MAX);
            if group_timer <= horizon.min(head_timer) {
                cx.advance_to(group_timer);
                self.driver.on_timeout(&mut self.world);
            } else if head_timer <= horizon {
                cx.advance_to(head_timer);
                head.decide(cx);
            } else if let Some(event) = cx.take_event() {
                last_event = cx.now();
                self.handle(event);
            } else {
                break;
            }
        }
        self.driver.check_idle(&self.world);
        self.world.head.check_all_answered();
    }

    fn handle(&mut self, event: Event) {
        let world = &mut self.world;
        world.cx.trace(format_args!("{event:?}"));
        match event {
            Event::Process(process, event) => {
                world.cluster.handle(&mut world.cx, &mut world.history, process, event)
            }
            Event::Replies(process) => self.driver.on_replies(world, process),
            Event::Supervisor(event) => self.driver.on_supervisor(world, event),
            Event::User(event) => self.driver.on_user(world, event),
            Event::Gateway(client, message) => self.driver.on_client(world, client, message),
            Event::Watch(event) => self.driver.on_watch(world, event),
            Event::Outsider(index, event) => self.outsiders.handle(&mut world.cx, index, event),
            Event::Head(event) => world.head.handle(&mut world.cx, event),
            Event::Rival(job, event) => self.rivals.handle(&mut world.cx, &mut world.head, job, event),
            Event::Answer(JOB, answer) => {
                if !std::mem::replace(&mut self.is_placed, true) {
                    check!(Devices, answer.is_ok(), "the first job does not get idle nodes: {answer:?}");
                    schedule_program(&mut world.cx, &world.scenario);
                    self.outsiders = Outsiders::schedule(&mut world.cx, &world.scenario);
                    self.faults.schedule(&mut world.cx, &world.scenario);
                }
                self.driver.on_answer(world, answer);
            }
            Event::Answer(job, answer) => self.rivals.on_granted(job, answer.unwrap_or_default()),
            Event::Resized(answer) => self.driver.on_resized(world, answer),
            Event::SpareNode => world.add_node(false),
            Event::Fault => self.faults.inject(world, &mut self.driver),
        }
    }
}
