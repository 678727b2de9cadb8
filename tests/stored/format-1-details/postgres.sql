CREATE SCHEMA trioagent;

CREATE TABLE trioagent.calls (
    "position" bigint NOT NULL,
    run_id text NOT NULL,
    call_id text NOT NULL,
    tool text NOT NULL,
    status text NOT NULL,
    attempts integer NOT NULL,
    phase text NOT NULL,
    author text NOT NULL,
    branch text NOT NULL
);

ALTER TABLE trioagent.calls ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME trioagent.calls_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE TABLE trioagent.events (
    run_id text NOT NULL,
    seq integer NOT NULL,
    data text NOT NULL
);

CREATE TABLE trioagent.holders (
    id text NOT NULL,
    commit_number bigint NOT NULL,
    seen_at timestamp with time zone NOT NULL
);

CREATE TABLE trioagent.runs (
    "position" bigint NOT NULL,
    id text NOT NULL,
    app text NOT NULL,
    user_id text NOT NULL,
    session_id text NOT NULL,
    parent_id text,
    parent_call_id text,
    status text NOT NULL,
    reason text,
    data text NOT NULL
);

ALTER TABLE trioagent.runs ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME trioagent.runs_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE TABLE trioagent.shared_state (
    app text NOT NULL,
    user_id text NOT NULL,
    name text NOT NULL,
    data text NOT NULL
);

CREATE TABLE trioagent.store_format (
    version integer NOT NULL
);

INSERT INTO trioagent.calls OVERRIDING SYSTEM VALUE VALUES (1, 'survivor', 'call_242e7bc55380d59436304c98', 'hold', 'running', 2, 'open', 'odds', '');
INSERT INTO trioagent.calls OVERRIDING SYSTEM VALUE VALUES (4, 'turn 2', 'call_6b18a9899da8480f57211c74', 'nap', 'completed', 1, 'closed', 'odds', '');
INSERT INTO trioagent.calls OVERRIDING SYSTEM VALUE VALUES (6, 'chatter', 'call_326fdca28b8dd5d26c19618a', 'chatter', 'completed', 1, 'closed', 'odds', '');
INSERT INTO trioagent.calls OVERRIDING SYSTEM VALUE VALUES (8, 'cached_job', 'call_06e87685b5f4d9c360f7a8c2', 'cached_job', 'completed', 1, 'closed', 'odds', '');
INSERT INTO trioagent.calls OVERRIDING SYSTEM VALUE VALUES (10, 'cached', 'call_4fc97ef4bce17ffa1076da28', 'cached', 'completed', 1, 'closed', 'odds', '');
INSERT INTO trioagent.calls OVERRIDING SYSTEM VALUE VALUES (12, 'asked twice', 'call_658f361ae790cb11401c73ed', 'order', 'completed', 1, 'closed', 'odds', '');
INSERT INTO trioagent.calls OVERRIDING SYSTEM VALUE VALUES (18, 'looped', 'call_fc86055ef3c50a01d2fb1830', 'exit_loop', 'completed', 1, 'closed', 'leaver', '');

INSERT INTO trioagent.events VALUES ('survivor', 1, '{"type":"UserMessage","run_id":"survivor","author":"user","seq":1,"timestamp":1798720619.5585575,"parts":[{"type":"Text","text":"hold"}]}');
INSERT INTO trioagent.events VALUES ('survivor', 2, '{"type":"AgentStarted","run_id":"survivor","author":"odds","seq":2,"timestamp":1798720619.5829163,"state_delta":{"turns":1},"path":"0"}');
INSERT INTO trioagent.events VALUES ('survivor', 3, '{"type":"ModelMessage","run_id":"survivor","author":"odds","seq":3,"timestamp":1798720619.5902586,"parts":[{"type":"ToolCall","id":"call_242e7bc55380d59436304c98","name":"hold"}],"reply_to":2,"asked_at":1798720619.589256}');
INSERT INTO trioagent.events VALUES ('survivor', 4, '{"type":"RunEnded","run_id":"survivor","author":"odds","seq":4,"timestamp":1798720621.078153,"status":"detached","reason":{"type":"LeaseLost"},"started_at":1798720619.558698}');
INSERT INTO trioagent.events VALUES ('turn 0', 1, '{"type":"UserMessage","run_id":"turn 0","author":"user","seq":1,"timestamp":1798720621.1287582,"parts":[{"type":"Text","text":""},{"type":"Image","data":"Zmlyc3Q="}]}');
INSERT INTO trioagent.events VALUES ('turn 0', 2, '{"type":"AgentStarted","run_id":"turn 0","author":"odds","seq":2,"timestamp":1798720621.1473396,"state_delta":{"turns":1},"path":"0"}');
INSERT INTO trioagent.events VALUES ('turn 0', 3, '{"type":"ModelMessage","run_id":"turn 0","author":"odds","seq":3,"timestamp":1798720621.169934,"parts":[{"type":"Text","text":"Ok."}],"reply_to":2,"asked_at":1798720621.16933}');
INSERT INTO trioagent.events VALUES ('turn 0', 4, '{"type":"RunEnded","run_id":"turn 0","author":"odds","seq":4,"timestamp":1798720621.1700757,"status":"completed","started_at":1798720621.1288466}');
INSERT INTO trioagent.events VALUES ('turn 1', 1, '{"type":"UserMessage","run_id":"turn 1","author":"user","seq":1,"timestamp":1798720621.1965988,"parts":[{"type":"Text","text":""},{"type":"Image","data":"c2Vjb25k"}]}');
INSERT INTO trioagent.events VALUES ('turn 1', 2, '{"type":"AgentStarted","run_id":"turn 1","author":"odds","seq":2,"timestamp":1798720621.2253208,"state_delta":{"turns":2},"path":"0"}');
INSERT INTO trioagent.events VALUES ('turn 1', 3, '{"type":"ModelMessage","run_id":"turn 1","author":"odds","seq":3,"timestamp":1798720621.2450902,"parts":[{"type":"Text","text":"Ok."}],"reply_to":2,"asked_at":1798720621.2445304,"trim":{"type":"Trim","media_kept":1,"media":1}}');
INSERT INTO trioagent.events VALUES ('turn 1', 4, '{"type":"RunEnded","run_id":"turn 1","author":"odds","seq":4,"timestamp":1798720621.2452314,"status":"completed","started_at":1798720621.1967204}');
INSERT INTO trioagent.events VALUES ('turn 2', 1, '{"type":"UserMessage","run_id":"turn 2","author":"user","seq":1,"timestamp":1798720621.2739444,"parts":[{"type":"Text","text":"nap"}]}');
INSERT INTO trioagent.events VALUES ('turn 2', 2, '{"type":"AgentStarted","run_id":"turn 2","author":"odds","seq":2,"timestamp":1798720621.3044345,"state_delta":{"turns":3},"path":"0"}');
INSERT INTO trioagent.events VALUES ('turn 2', 3, '{"type":"ModelMessage","run_id":"turn 2","author":"odds","seq":3,"timestamp":1798720621.319189,"parts":[{"type":"ToolCall","id":"call_6b18a9899da8480f57211c74","name":"nap"}],"reply_to":2,"asked_at":1798720621.3185368}');
INSERT INTO trioagent.events VALUES ('turn 2', 4, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":4,"timestamp":1798720621.341567,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_cf11fbee05e20afaf518bb9142799caf","timeout":0.0,"deadline":1483360621.341242}');
INSERT INTO trioagent.events VALUES ('turn 2', 5, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":5,"timestamp":1798720621.3625548,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_cf11fbee05e20afaf518bb9142799caf"}');
INSERT INTO trioagent.events VALUES ('turn 2', 6, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":6,"timestamp":1798720621.3807545,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_c83aacb4dd2f62a88f5fa7f1c378a050","timeout":0.0,"deadline":1483360621.3804386}');
INSERT INTO trioagent.events VALUES ('turn 2', 7, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":7,"timestamp":1798720621.3984787,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_c83aacb4dd2f62a88f5fa7f1c378a050"}');
INSERT INTO trioagent.events VALUES ('turn 2', 8, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":8,"timestamp":1798720621.4134676,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_9c42d56a167f10cddfc7f2623190a1dd","timeout":0.0,"deadline":1483360621.4131522}');
INSERT INTO trioagent.events VALUES ('turn 2', 9, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":9,"timestamp":1798720621.4345758,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_9c42d56a167f10cddfc7f2623190a1dd"}');
INSERT INTO trioagent.events VALUES ('turn 2', 10, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":10,"timestamp":1798720621.453435,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_3311f1d5a3a83ccb5a8cce27c55713c0","timeout":0.0,"deadline":1483360621.453121}');
INSERT INTO trioagent.events VALUES ('turn 2', 11, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":11,"timestamp":1798720621.4667165,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_3311f1d5a3a83ccb5a8cce27c55713c0"}');
INSERT INTO trioagent.events VALUES ('turn 2', 12, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":12,"timestamp":1798720621.4820938,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_7918f0c8debb71cc1a36076f14176451","timeout":0.0,"deadline":1483360621.4817605}');
INSERT INTO trioagent.events VALUES ('turn 2', 13, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":13,"timestamp":1798720621.4908981,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_7918f0c8debb71cc1a36076f14176451"}');
INSERT INTO trioagent.events VALUES ('turn 2', 14, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":14,"timestamp":1798720621.4976077,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_08851e6eb9b240609e3f4beb1fd77987","timeout":0.0,"deadline":1483360621.4972823}');
INSERT INTO trioagent.events VALUES ('turn 2', 15, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":15,"timestamp":1798720621.5111887,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_08851e6eb9b240609e3f4beb1fd77987"}');
INSERT INTO trioagent.events VALUES ('turn 2', 16, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":16,"timestamp":1798720621.5177352,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_a2938d53a764cd233ea4b10a535a57af","timeout":0.0,"deadline":1483360621.5174172}');
INSERT INTO trioagent.events VALUES ('turn 2', 17, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":17,"timestamp":1798720621.5270095,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_a2938d53a764cd233ea4b10a535a57af"}');
INSERT INTO trioagent.events VALUES ('turn 2', 18, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":18,"timestamp":1798720621.533811,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_8db79e8223c6d3d0c9570a6eb1921995","timeout":0.0,"deadline":1483360621.5334857}');
INSERT INTO trioagent.events VALUES ('turn 2', 19, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":19,"timestamp":1798720621.5430102,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_8db79e8223c6d3d0c9570a6eb1921995"}');
INSERT INTO trioagent.events VALUES ('turn 2', 20, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":20,"timestamp":1798720621.5498724,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_61242cd7233b99eeb06c2a837ffc7c68","timeout":0.0,"deadline":1483360621.5495543}');
INSERT INTO trioagent.events VALUES ('turn 2', 21, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":21,"timestamp":1798720621.5589995,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_61242cd7233b99eeb06c2a837ffc7c68"}');
INSERT INTO trioagent.events VALUES ('turn 2', 22, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":22,"timestamp":1798720621.565956,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_0a35d3317022e024aadb42c6ba9c1489","timeout":0.0,"deadline":1483360621.5656252}');
INSERT INTO trioagent.events VALUES ('turn 2', 23, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":23,"timestamp":1798720621.5749452,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_0a35d3317022e024aadb42c6ba9c1489"}');
INSERT INTO trioagent.events VALUES ('turn 2', 24, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":24,"timestamp":1798720621.5818481,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_fac3dd260b8d0628bcbc4453384f025b","timeout":0.0,"deadline":1483360621.5815241}');
INSERT INTO trioagent.events VALUES ('turn 2', 25, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":25,"timestamp":1798720621.5910563,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_fac3dd260b8d0628bcbc4453384f025b"}');
INSERT INTO trioagent.events VALUES ('turn 2', 26, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":26,"timestamp":1798720621.594511,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_0cccf62c0ea127c163e7a2e7c8483c61","timeout":0.0,"deadline":1483360621.5941958}');
INSERT INTO trioagent.events VALUES ('turn 2', 27, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":27,"timestamp":1798720621.6067896,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_0cccf62c0ea127c163e7a2e7c8483c61"}');
INSERT INTO trioagent.events VALUES ('turn 2', 28, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":28,"timestamp":1798720621.6215105,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_f357accc54c7c1f4a65fed2084f91aab","timeout":0.0,"deadline":1483360621.6211932}');
INSERT INTO trioagent.events VALUES ('turn 2', 29, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":29,"timestamp":1798720621.6286793,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_f357accc54c7c1f4a65fed2084f91aab"}');
INSERT INTO trioagent.events VALUES ('turn 2', 30, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":30,"timestamp":1798720621.637355,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_a636117a3f35bfeef8cd11000e2c67a3","timeout":0.0,"deadline":1483360621.63704}');
INSERT INTO trioagent.events VALUES ('turn 2', 31, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":31,"timestamp":1798720621.64446,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_a636117a3f35bfeef8cd11000e2c67a3"}');
INSERT INTO trioagent.events VALUES ('turn 2', 32, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":32,"timestamp":1798720621.6492136,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_d2d4e637c5ca8ad229f7eeb73293c8aa","timeout":0.0,"deadline":1483360621.6489058}');
INSERT INTO trioagent.events VALUES ('turn 2', 33, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":33,"timestamp":1798720621.6543171,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_d2d4e637c5ca8ad229f7eeb73293c8aa"}');
INSERT INTO trioagent.events VALUES ('turn 2', 34, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":34,"timestamp":1798720621.6604283,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_1a5530286e443e950f9db6b7995ce6fa","timeout":0.0,"deadline":1483360621.6601124}');
INSERT INTO trioagent.events VALUES ('turn 2', 35, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":35,"timestamp":1798720621.6663823,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_1a5530286e443e950f9db6b7995ce6fa"}');
INSERT INTO trioagent.events VALUES ('turn 2', 36, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":36,"timestamp":1798720621.6696935,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_9019080ac26610886b35ba11fc4e3765","timeout":0.0,"deadline":1483360621.6693838}');
INSERT INTO trioagent.events VALUES ('turn 2', 37, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":37,"timestamp":1798720621.678966,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_9019080ac26610886b35ba11fc4e3765"}');
INSERT INTO trioagent.events VALUES ('turn 2', 38, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":38,"timestamp":1798720621.6853945,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_4588a3ec5f74859a3ebb5d7afa87b68c","timeout":0.0,"deadline":1483360621.685081}');
INSERT INTO trioagent.events VALUES ('turn 2', 39, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":39,"timestamp":1798720621.694245,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_4588a3ec5f74859a3ebb5d7afa87b68c"}');
INSERT INTO trioagent.events VALUES ('turn 2', 40, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":40,"timestamp":1798720621.69715,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_087ee02400df98bcc25a9bfa53337be3","timeout":0.0,"deadline":1483360621.6968412}');
INSERT INTO trioagent.events VALUES ('turn 2', 41, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":41,"timestamp":1798720621.706485,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_087ee02400df98bcc25a9bfa53337be3"}');
INSERT INTO trioagent.events VALUES ('turn 2', 42, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":42,"timestamp":1798720621.712469,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_0ca0192a46cacd9e4078fc020b277551","timeout":0.0,"deadline":1483360621.712147}');
INSERT INTO trioagent.events VALUES ('turn 2', 43, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":43,"timestamp":1798720621.726702,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_0ca0192a46cacd9e4078fc020b277551"}');
INSERT INTO trioagent.events VALUES ('turn 2', 44, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":44,"timestamp":1798720621.731285,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_19f3b4241e606d9fa2bb7857bd8b0790","timeout":0.0,"deadline":1483360621.7309728}');
INSERT INTO trioagent.events VALUES ('turn 2', 45, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":45,"timestamp":1798720621.7453284,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_19f3b4241e606d9fa2bb7857bd8b0790"}');
INSERT INTO trioagent.events VALUES ('turn 2', 46, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":46,"timestamp":1798720621.7614505,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_214e42cf006de3a4fd8e3263e8e15b42","timeout":0.0,"deadline":1483360621.7611337}');
INSERT INTO trioagent.events VALUES ('turn 2', 47, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":47,"timestamp":1798720621.7677386,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_214e42cf006de3a4fd8e3263e8e15b42"}');
INSERT INTO trioagent.events VALUES ('turn 2', 48, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":48,"timestamp":1798720621.7770824,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_4e9b1011617a5af826485ec51b2bfea2","timeout":0.0,"deadline":1483360621.7767663}');
INSERT INTO trioagent.events VALUES ('turn 2', 49, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":49,"timestamp":1798720621.7823913,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_4e9b1011617a5af826485ec51b2bfea2"}');
INSERT INTO trioagent.events VALUES ('turn 2', 50, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":50,"timestamp":1798720621.7893307,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_780408162ae1dacb795c8dfd9e44cf39","timeout":0.0,"deadline":1483360621.7890184}');
INSERT INTO trioagent.events VALUES ('turn 2', 51, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":51,"timestamp":1798720621.794317,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_780408162ae1dacb795c8dfd9e44cf39"}');
INSERT INTO trioagent.events VALUES ('turn 2', 52, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":52,"timestamp":1798720621.8004155,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_e138a1e9f42f9b9136b9f484bd767b69","timeout":0.0,"deadline":1483360621.8001015}');
INSERT INTO trioagent.events VALUES ('turn 2', 53, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":53,"timestamp":1798720621.8062623,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_e138a1e9f42f9b9136b9f484bd767b69"}');
INSERT INTO trioagent.events VALUES ('turn 2', 54, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":54,"timestamp":1798720621.8124497,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_707e861ab17be29139fdbd0dd8a6bd0d","timeout":0.0,"deadline":1483360621.8121383}');
INSERT INTO trioagent.events VALUES ('turn 2', 55, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":55,"timestamp":1798720621.8183184,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_707e861ab17be29139fdbd0dd8a6bd0d"}');
INSERT INTO trioagent.events VALUES ('turn 2', 56, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":56,"timestamp":1798720621.8211815,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_e020f42bfca2fa8554c73ce1b49547a8","timeout":0.0,"deadline":1483360621.8208733}');
INSERT INTO trioagent.events VALUES ('turn 2', 57, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":57,"timestamp":1798720621.8408148,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_e020f42bfca2fa8554c73ce1b49547a8"}');
INSERT INTO trioagent.events VALUES ('turn 2', 58, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":58,"timestamp":1798720621.849536,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_1f890144fe9b1ca0aa6b1c09c43a9e4e","timeout":0.0,"deadline":1483360621.8492193}');
INSERT INTO trioagent.events VALUES ('turn 2', 59, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":59,"timestamp":1798720621.85438,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_1f890144fe9b1ca0aa6b1c09c43a9e4e"}');
INSERT INTO trioagent.events VALUES ('turn 2', 60, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":60,"timestamp":1798720621.8572176,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_301836535498ee0f187465030a551f4d","timeout":0.0,"deadline":1483360621.8569102}');
INSERT INTO trioagent.events VALUES ('turn 2', 61, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":61,"timestamp":1798720621.8665133,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_301836535498ee0f187465030a551f4d"}');
INSERT INTO trioagent.events VALUES ('turn 2', 62, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":62,"timestamp":1798720621.869219,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_5739a301ff3d47d4a61625db2df530ab","timeout":0.0,"deadline":1483360621.8689086}');
INSERT INTO trioagent.events VALUES ('turn 2', 63, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":63,"timestamp":1798720621.8783636,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_5739a301ff3d47d4a61625db2df530ab"}');
INSERT INTO trioagent.events VALUES ('turn 2', 64, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":64,"timestamp":1798720621.8844538,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_4299321084cca3b87969aabe1ccefd5e","timeout":0.0,"deadline":1483360621.8841333}');
INSERT INTO trioagent.events VALUES ('turn 2', 65, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":65,"timestamp":1798720621.8902628,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_4299321084cca3b87969aabe1ccefd5e"}');
INSERT INTO trioagent.events VALUES ('turn 2', 66, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":66,"timestamp":1798720621.893228,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_a4a36748778dd62701c646b7fc196796","timeout":0.0,"deadline":1483360621.8929212}');
INSERT INTO trioagent.events VALUES ('turn 2', 67, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":67,"timestamp":1798720621.9025319,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_a4a36748778dd62701c646b7fc196796"}');
INSERT INTO trioagent.events VALUES ('turn 2', 68, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":68,"timestamp":1798720621.908473,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_0e7c0af102e849e1dc6dc0d26e4771fc","timeout":0.0,"deadline":1483360621.9081557}');
INSERT INTO trioagent.events VALUES ('turn 2', 69, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":69,"timestamp":1798720621.9145458,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_0e7c0af102e849e1dc6dc0d26e4771fc"}');
INSERT INTO trioagent.events VALUES ('turn 2', 70, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":70,"timestamp":1798720621.9204595,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_6728c5d63ee9111dc1ed6e2eb8f5ad2f","timeout":0.0,"deadline":1483360621.9201403}');
INSERT INTO trioagent.events VALUES ('turn 2', 71, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":71,"timestamp":1798720621.926636,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_6728c5d63ee9111dc1ed6e2eb8f5ad2f"}');
INSERT INTO trioagent.events VALUES ('turn 2', 72, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":72,"timestamp":1798720621.9312344,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_15f251b4f84d98e65533a4e81c42971c","timeout":0.0,"deadline":1483360621.9309206}');
INSERT INTO trioagent.events VALUES ('turn 2', 73, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":73,"timestamp":1798720621.9447083,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_15f251b4f84d98e65533a4e81c42971c"}');
INSERT INTO trioagent.events VALUES ('turn 2', 74, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":74,"timestamp":1798720621.953553,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_f10e448b52c80d5a8dd99f9451e203d2","timeout":0.0,"deadline":1483360621.9532375}');
INSERT INTO trioagent.events VALUES ('turn 2', 75, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":75,"timestamp":1798720621.9646688,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_f10e448b52c80d5a8dd99f9451e203d2"}');
INSERT INTO trioagent.events VALUES ('turn 2', 76, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":76,"timestamp":1798720621.9736779,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_3c3a9048e75589adbb527e125f192e23","timeout":0.0,"deadline":1483360621.9733274}');
INSERT INTO trioagent.events VALUES ('turn 2', 77, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":77,"timestamp":1798720621.9847627,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_3c3a9048e75589adbb527e125f192e23"}');
INSERT INTO trioagent.events VALUES ('turn 2', 78, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":78,"timestamp":1798720621.9936469,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_4d9b253ff84fd434d5909df133fee8b3","timeout":0.0,"deadline":1483360621.9932997}');
INSERT INTO trioagent.events VALUES ('turn 2', 79, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":79,"timestamp":1798720622.0047379,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_4d9b253ff84fd434d5909df133fee8b3"}');
INSERT INTO trioagent.events VALUES ('turn 2', 80, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":80,"timestamp":1798720622.0096152,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_69dbeadb27f602dcadf961f72a49a073","timeout":0.0,"deadline":1483360622.0092955}');
INSERT INTO trioagent.events VALUES ('turn 2', 81, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":81,"timestamp":1798720622.0247757,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_69dbeadb27f602dcadf961f72a49a073"}');
INSERT INTO trioagent.events VALUES ('turn 2', 82, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":82,"timestamp":1798720622.0294745,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_3476f6bbf87c2a8111885443fe8794f9","timeout":0.0,"deadline":1483360622.0291586}');
INSERT INTO trioagent.events VALUES ('turn 2', 83, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":83,"timestamp":1798720622.0407605,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_3476f6bbf87c2a8111885443fe8794f9"}');
INSERT INTO trioagent.events VALUES ('turn 2', 84, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":84,"timestamp":1798720622.0497277,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_7058132b71e2b27a1900e733cae5a4c1","timeout":0.0,"deadline":1483360622.0494072}');
INSERT INTO trioagent.events VALUES ('turn 2', 85, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":85,"timestamp":1798720622.0637302,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_7058132b71e2b27a1900e733cae5a4c1"}');
INSERT INTO trioagent.events VALUES ('turn 2', 86, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":86,"timestamp":1798720622.0693958,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_d532956f6e7213a3d2366084c8b3cc21","timeout":0.0,"deadline":1483360622.0690808}');
INSERT INTO trioagent.events VALUES ('turn 2', 87, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":87,"timestamp":1798720622.0766597,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_d532956f6e7213a3d2366084c8b3cc21"}');
INSERT INTO trioagent.events VALUES ('turn 2', 88, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":88,"timestamp":1798720622.085652,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_daff4b2a4a8b7e3dc28e96fac224369b","timeout":0.0,"deadline":1483360622.0852985}');
INSERT INTO trioagent.events VALUES ('turn 2', 89, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":89,"timestamp":1798720622.0947855,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_daff4b2a4a8b7e3dc28e96fac224369b"}');
INSERT INTO trioagent.events VALUES ('turn 2', 90, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":90,"timestamp":1798720622.0996683,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_aee40f834a0527238a53088cc8b8f75d","timeout":0.0,"deadline":1483360622.0993228}');
INSERT INTO trioagent.events VALUES ('turn 2', 91, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":91,"timestamp":1798720622.104756,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_aee40f834a0527238a53088cc8b8f75d"}');
INSERT INTO trioagent.events VALUES ('turn 2', 92, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":92,"timestamp":1798720622.1072016,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_c87850ced7b26b07358d99aa0804bf99","timeout":0.0,"deadline":1483360622.106888}');
INSERT INTO trioagent.events VALUES ('turn 2', 93, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":93,"timestamp":1798720622.1164517,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_c87850ced7b26b07358d99aa0804bf99"}');
INSERT INTO trioagent.events VALUES ('turn 2', 94, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":94,"timestamp":1798720622.1213558,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_53b0f9b1a5cc7d085dbea5ebec437d84","timeout":0.0,"deadline":1483360622.121034}');
INSERT INTO trioagent.events VALUES ('turn 2', 95, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":95,"timestamp":1798720622.1271765,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_53b0f9b1a5cc7d085dbea5ebec437d84"}');
INSERT INTO trioagent.events VALUES ('turn 2', 96, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":96,"timestamp":1798720622.129333,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_2f96cad1fda81c3fa66b6de1d8c0437a","timeout":0.0,"deadline":1483360622.129026}');
INSERT INTO trioagent.events VALUES ('turn 2', 97, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":97,"timestamp":1798720622.1342378,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_2f96cad1fda81c3fa66b6de1d8c0437a"}');
INSERT INTO trioagent.events VALUES ('turn 2', 98, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":98,"timestamp":1798720622.1371589,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_d1cc77458be04f6f075fc4dbe4529b46","timeout":0.0,"deadline":1483360622.1368515}');
INSERT INTO trioagent.events VALUES ('turn 2', 99, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":99,"timestamp":1798720622.1481168,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_d1cc77458be04f6f075fc4dbe4529b46"}');
INSERT INTO trioagent.events VALUES ('turn 2', 100, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":100,"timestamp":1798720622.1506166,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_83f58efab7aae8dee2f4bb307de03c36","timeout":0.0,"deadline":1483360622.1503062}');
INSERT INTO trioagent.events VALUES ('turn 2', 101, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":101,"timestamp":1798720622.1567836,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_83f58efab7aae8dee2f4bb307de03c36"}');
INSERT INTO trioagent.events VALUES ('turn 2', 102, '{"type":"Sleep","run_id":"turn 2","author":"odds","seq":102,"timestamp":1798720622.1606874,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_85e7fa014af9a8d432f5a0293e9c36c3","timeout":0.0,"deadline":1483360622.1603756}');
INSERT INTO trioagent.events VALUES ('turn 2', 103, '{"type":"TimeUp","run_id":"turn 2","author":"odds","seq":103,"timestamp":1798720622.1644106,"call_id":"call_6b18a9899da8480f57211c74","id":"wait_85e7fa014af9a8d432f5a0293e9c36c3"}');
INSERT INTO trioagent.events VALUES ('turn 2', 104, '{"type":"ToolResult","run_id":"turn 2","author":"odds","seq":104,"timestamp":1798720622.1677573,"call_id":"call_6b18a9899da8480f57211c74","name":"nap"}');
INSERT INTO trioagent.events VALUES ('turn 2', 105, '{"type":"ModelMessage","run_id":"turn 2","author":"odds","seq":105,"timestamp":1798720622.173883,"parts":[{"type":"Text","text":"Ok."}],"reply_to":104,"asked_at":1798720622.17317}');
INSERT INTO trioagent.events VALUES ('turn 2', 106, '{"type":"RunEnded","run_id":"turn 2","author":"odds","seq":106,"timestamp":1798720622.1740704,"status":"completed","started_at":1798720621.2740064}');
INSERT INTO trioagent.events VALUES ('turn 3', 1, '{"type":"UserMessage","run_id":"turn 3","author":"user","seq":1,"timestamp":1798720622.1872647,"parts":[{"type":"Text","text":""}]}');
INSERT INTO trioagent.events VALUES ('turn 3', 2, '{"type":"AgentStarted","run_id":"turn 3","author":"odds","seq":2,"timestamp":1798720622.1979337,"state_delta":{"turns":4},"path":"0"}');
INSERT INTO trioagent.events VALUES ('turn 3', 3, '{"type":"ModelMessage","run_id":"turn 3","author":"odds","seq":3,"timestamp":1798720622.20247,"parts":[{"type":"Text","text":"Ok."}],"reply_to":2,"asked_at":1798720622.200817}');
INSERT INTO trioagent.events VALUES ('turn 3', 4, '{"type":"RunEnded","run_id":"turn 3","author":"odds","seq":4,"timestamp":1798720622.202608,"status":"completed","started_at":1798720622.1873164}');
INSERT INTO trioagent.events VALUES ('chatter', 1, '{"type":"UserMessage","run_id":"chatter","author":"user","seq":1,"timestamp":1798720622.2189994,"parts":[{"type":"Text","text":"chatter"}]}');
INSERT INTO trioagent.events VALUES ('chatter', 2, '{"type":"AgentStarted","run_id":"chatter","author":"odds","seq":2,"timestamp":1798720622.225454,"state_delta":{"turns":1},"path":"0"}');
INSERT INTO trioagent.events VALUES ('chatter', 3, '{"type":"ModelMessage","run_id":"chatter","author":"odds","seq":3,"timestamp":1798720622.2296093,"parts":[{"type":"ToolCall","id":"call_326fdca28b8dd5d26c19618a","name":"chatter","kind":"background"}],"reply_to":2,"asked_at":1798720622.229}');
INSERT INTO trioagent.events VALUES ('chatter', 4, '{"type":"ToolResult","run_id":"chatter","author":"odds","seq":4,"timestamp":1798720622.2296093,"call_id":"call_326fdca28b8dd5d26c19618a","name":"chatter","value":{"status":"started"}}');
INSERT INTO trioagent.events VALUES ('chatter', 5, '{"type":"ModelMessage","run_id":"chatter","author":"odds","seq":5,"timestamp":1798720622.2344985,"parts":[{"type":"Text","text":"Ok."}],"reply_to":4,"asked_at":1798720622.2322574}');
INSERT INTO trioagent.events VALUES ('chatter', 6, '{"type":"ToolReport","run_id":"chatter","author":"odds","seq":6,"timestamp":1798720622.2344985,"call_id":"call_326fdca28b8dd5d26c19618a","name":"chatter","updates":[3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31,32,33,34,35,36,37,38,39,40,41,42,43,44,45,46,47,48,49,50,51,52,53,54,55,56,57,58,59,60,61,62,63,64,65,66,67,68,69,70,71,72,73,74,75,76,77,78,79,80,81,82,83,84,85,86,87,88,89,90,91,92,93,94,95,96,97,98,99,100,101,102],"skipped":3,"status":"completed","value":"ConnectionError: it has hung up","error_code":"TOOL_ERROR","max_chars":200}');
INSERT INTO trioagent.events VALUES ('chatter', 7, '{"type":"ModelMessage","run_id":"chatter","author":"odds","seq":7,"timestamp":1798720622.2375627,"parts":[{"type":"Text","text":"Ok."}],"reply_to":6,"asked_at":1798720622.2370114}');
INSERT INTO trioagent.events VALUES ('chatter', 8, '{"type":"RunEnded","run_id":"chatter","author":"odds","seq":8,"timestamp":1798720622.2377138,"status":"completed","started_at":1798720622.21905}');
INSERT INTO trioagent.events VALUES ('cached_job', 1, '{"type":"UserMessage","run_id":"cached_job","author":"user","seq":1,"timestamp":1798720622.2469606,"parts":[{"type":"Text","text":"cached_job"}]}');
INSERT INTO trioagent.events VALUES ('cached_job', 2, '{"type":"AgentStarted","run_id":"cached_job","author":"odds","seq":2,"timestamp":1798720622.2536151,"state_delta":{"turns":1},"path":"0"}');
INSERT INTO trioagent.events VALUES ('behind', 3, '{"type":"RunEnded","run_id":"behind","author":"odds","seq":3,"timestamp":1798720622.6244955,"status":"detached","reason":{"type":"Detach"},"started_at":1798720622.6178946,"stopped_at":1798720622.6212137}');
INSERT INTO trioagent.events VALUES ('cached_job', 3, '{"type":"ModelMessage","run_id":"cached_job","author":"odds","seq":3,"timestamp":1798720622.2617087,"parts":[{"type":"ToolCall","id":"call_06e87685b5f4d9c360f7a8c2","name":"cached_job","kind":"background"}],"reply_to":2,"asked_at":1798720622.2610648}');
INSERT INTO trioagent.events VALUES ('cached_job', 4, '{"type":"ToolResult","run_id":"cached_job","author":"odds","seq":4,"timestamp":1798720622.2617087,"call_id":"call_06e87685b5f4d9c360f7a8c2","name":"cached_job","value":{"status":"started"}}');
INSERT INTO trioagent.events VALUES ('cached_job', 5, '{"type":"ModelMessage","run_id":"cached_job","author":"odds","seq":5,"timestamp":1798720622.2699108,"parts":[{"type":"Text","text":"Ok."}],"reply_to":4,"asked_at":1798720622.2691715}');
INSERT INTO trioagent.events VALUES ('cached_job', 6, '{"type":"ToolReport","run_id":"cached_job","author":"odds","seq":6,"timestamp":1798720622.2699108,"call_id":"call_06e87685b5f4d9c360f7a8c2","name":"cached_job","status":"completed","value":"from a hook","from_hook":true}');
INSERT INTO trioagent.events VALUES ('cached_job', 7, '{"type":"ModelMessage","run_id":"cached_job","author":"odds","seq":7,"timestamp":1798720622.273557,"parts":[{"type":"Text","text":"Ok."}],"reply_to":6,"asked_at":1798720622.2729988}');
INSERT INTO trioagent.events VALUES ('cached_job', 8, '{"type":"RunEnded","run_id":"cached_job","author":"odds","seq":8,"timestamp":1798720622.273727,"status":"completed","started_at":1798720622.2470152}');
INSERT INTO trioagent.events VALUES ('cached', 1, '{"type":"UserMessage","run_id":"cached","author":"user","seq":1,"timestamp":1798720622.287398,"parts":[{"type":"Text","text":"cached"}]}');
INSERT INTO trioagent.events VALUES ('cached', 2, '{"type":"AgentStarted","run_id":"cached","author":"odds","seq":2,"timestamp":1798720622.2935305,"state_delta":{"turns":1},"path":"0"}');
INSERT INTO trioagent.events VALUES ('cached', 3, '{"type":"ModelMessage","run_id":"cached","author":"odds","seq":3,"timestamp":1798720622.3018947,"parts":[{"type":"ToolCall","id":"call_4fc97ef4bce17ffa1076da28","name":"cached"}],"reply_to":2,"asked_at":1798720622.3012211}');
INSERT INTO trioagent.events VALUES ('cached', 4, '{"type":"ToolResult","run_id":"cached","author":"odds","seq":4,"timestamp":1798720622.3057523,"actions":{"type":"Actions","ends_turn":true,"artifacts":[["report.pdf",2]]},"call_id":"call_4fc97ef4bce17ffa1076da28","name":"cached","value":"from a hook","from_hook":true}');
INSERT INTO trioagent.events VALUES ('cached', 5, '{"type":"AgentEnded","run_id":"cached","author":"odds","seq":5,"timestamp":1798720622.3093705,"actions":{"type":"Actions","ends_turn":true},"path":"0","text":"from a hook"}');
INSERT INTO trioagent.events VALUES ('cached', 6, '{"type":"RunEnded","run_id":"cached","author":"odds","seq":6,"timestamp":1798720622.3095207,"status":"completed","started_at":1798720622.287456}');
INSERT INTO trioagent.events VALUES ('asked twice', 1, '{"type":"UserMessage","run_id":"asked twice","author":"user","seq":1,"timestamp":1798720622.3211377,"parts":[{"type":"Text","text":"order"}]}');
INSERT INTO trioagent.events VALUES ('asked twice', 2, '{"type":"AgentStarted","run_id":"asked twice","author":"odds","seq":2,"timestamp":1798720622.3320656,"state_delta":{"turns":1},"path":"0"}');
INSERT INTO trioagent.events VALUES ('asked twice', 3, '{"type":"ModelMessage","run_id":"asked twice","author":"odds","seq":3,"timestamp":1798720622.3445442,"parts":[{"type":"ToolCall","id":"call_658f361ae790cb11401c73ed","name":"order"}],"reply_to":2,"asked_at":1798720622.3411028}');
INSERT INTO trioagent.events VALUES ('asked twice', 4, '{"type":"Question","run_id":"asked twice","author":"odds","seq":4,"timestamp":1798720622.3445442,"call_id":"call_658f361ae790cb11401c73ed","tool":"order","args":{},"kind":"confirm","full_args":{}}');
INSERT INTO trioagent.events VALUES ('asked twice', 5, '{"type":"RunEnded","run_id":"asked twice","author":"odds","seq":5,"timestamp":1798720622.3583817,"status":"waiting","started_at":1798720622.321214,"stopped_at":1798720622.357706}');
INSERT INTO trioagent.events VALUES ('asked twice', 6, '{"type":"Answer","run_id":"asked twice","author":"user","seq":6,"timestamp":1798720622.3826735,"call_id":"call_658f361ae790cb11401c73ed","value":true}');
INSERT INTO trioagent.events VALUES ('asked twice', 7, '{"type":"Question","run_id":"asked twice","author":"odds","seq":7,"timestamp":1798720622.4020107,"call_id":"call_658f361ae790cb11401c73ed","tool":"order","args":{},"kind":"result","attempt":1}');
INSERT INTO trioagent.events VALUES ('asked twice', 8, '{"type":"RunEnded","run_id":"asked twice","author":"odds","seq":8,"timestamp":1798720622.4126644,"status":"waiting","started_at":1798720622.3828225,"stopped_at":1798720622.4098938}');
INSERT INTO trioagent.events VALUES ('asked twice', 9, '{"type":"Answer","run_id":"asked twice","author":"user","seq":9,"timestamp":1798720622.4471843,"call_id":"call_658f361ae790cb11401c73ed","value":"shipped","attempt":1}');
INSERT INTO trioagent.events VALUES ('asked twice', 10, '{"type":"ToolResult","run_id":"asked twice","author":"odds","seq":10,"timestamp":1798720622.4694855,"call_id":"call_658f361ae790cb11401c73ed","name":"order","value":"shipped"}');
INSERT INTO trioagent.events VALUES ('asked twice', 11, '{"type":"ModelMessage","run_id":"asked twice","author":"odds","seq":11,"timestamp":1798720622.48852,"parts":[{"type":"Text","text":"Ok."}],"reply_to":10,"asked_at":1798720622.4853735}');
INSERT INTO trioagent.events VALUES ('asked twice', 12, '{"type":"RunEnded","run_id":"asked twice","author":"odds","seq":12,"timestamp":1798720622.4887211,"status":"completed","started_at":1798720622.4473143}');
INSERT INTO trioagent.events VALUES ('looped', 1, '{"type":"UserMessage","run_id":"looped","author":"user","seq":1,"timestamp":1798720622.5240314,"parts":[{"type":"Text","text":"go"}]}');
INSERT INTO trioagent.events VALUES ('looped', 2, '{"type":"AgentStarted","run_id":"looped","author":"leaver","seq":2,"timestamp":1798720622.5338097,"path":"0.0"}');
INSERT INTO trioagent.events VALUES ('looped', 3, '{"type":"ModelMessage","run_id":"looped","author":"leaver","seq":3,"timestamp":1798720622.5452926,"parts":[{"type":"ToolCall","id":"call_fc86055ef3c50a01d2fb1830","name":"exit_loop"}],"reply_to":2,"asked_at":1798720622.544693}');
INSERT INTO trioagent.events VALUES ('looped', 4, '{"type":"ToolResult","run_id":"looped","author":"leaver","seq":4,"timestamp":1798720622.553679,"actions":{"type":"Actions","ends_turn":true,"ends_loop":true},"call_id":"call_fc86055ef3c50a01d2fb1830","name":"exit_loop"}');
INSERT INTO trioagent.events VALUES ('looped', 5, '{"type":"AgentEnded","run_id":"looped","author":"leaver","seq":5,"timestamp":1798720622.5572104,"actions":{"type":"Actions","ends_turn":true,"ends_loop":true},"path":"0.0"}');
INSERT INTO trioagent.events VALUES ('looped', 6, '{"type":"AgentEnded","run_id":"looped","author":"loop","seq":6,"timestamp":1798720622.5656462,"path":"0"}');
INSERT INTO trioagent.events VALUES ('looped', 7, '{"type":"RunEnded","run_id":"looped","author":"loop","seq":7,"timestamp":1798720622.565792,"status":"completed","started_at":1798720622.5241046}');
INSERT INTO trioagent.events VALUES ('imported', 1, '{"type":"UserMessage","run_id":"imported","author":"user","seq":1,"timestamp":1798720622.5735128,"parts":[{"type":"Text","text":"go"}]}');
INSERT INTO trioagent.events VALUES ('imported', 2, '{"type":"Note","run_id":"imported","author":"odds","branch":"//0#lane","seq":2,"timestamp":1798720622.5735128,"usage":{"type":"Usage","input_tokens":7},"model":"hosted-2030"}');
INSERT INTO trioagent.events VALUES ('imported', 3, '{"type":"RunEnded","run_id":"imported","author":"odds","seq":3,"timestamp":1798720622.5735128,"status":"aborted","reason":{"type":"Abort","message":"it was unfinished when it was imported"}}');
INSERT INTO trioagent.events VALUES ('behind', 1, '{"type":"UserMessage","run_id":"behind","author":"user","seq":1,"timestamp":1798720622.592576,"parts":[{"type":"Text","text":""}]}');
INSERT INTO trioagent.events VALUES ('behind', 2, '{"type":"RunEnded","run_id":"behind","author":"odds","seq":2,"timestamp":1798720622.6019588,"status":"detached","reason":{"type":"Detach"},"started_at":1798720622.592671,"stopped_at":1798720622.6013339}');

INSERT INTO trioagent.holders VALUES ('ee85a141bb2fcd21', 5, '2026-12-31 12:36:59.591109+00');
INSERT INTO trioagent.holders VALUES ('9ab26540e46df0c6', 307, '2026-12-31 12:37:02.625004+00');

INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (121, 'chatter', 'odds', 'default', 'chatter', NULL, NULL, 'completed', NULL, '{"id":"chatter","app":"odds","user":"default","session_id":"chatter","agent":"odds","created_at":1798720622.2172217,"updated_at":1798720622.2377138,"started_at":1798720622.21905,"childless_at":1798720622.21905,"turn":1,"overtaken":[],"status":"completed","text":"Ok.","usage":{"type":"Usage","model_calls":3},"seconds":0.0185697078704834,"last_seq":8,"lease":30.0,"seen_at":1483360622.2372608,"progress":4}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (1, 'survivor', 'odds', 'default', 's', NULL, NULL, 'running', NULL, '{"id":"survivor","app":"odds","user":"default","session_id":"s","agent":"odds","created_at":1798720619.497172,"updated_at":1798720621.0988839,"started_at":1798720621.07842,"childless_at":1798720621.07842,"turn":1,"overtaken":[],"usage":{"type":"Usage","model_calls":1},"seconds":0.052989959716796875,"last_seq":4,"owner":"9ab26540e46df0c6.2864b500255a.a4f9bee8c2ef0556n","lease":30.0,"seen_at":1483360621.0985427,"progress":1,"recovered_at":1,"recoveries":1,"linger":{"type":"Linger","seconds":3600,"reason":{"type":"Abort","message":"its client has gone"}}}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (13, 'turn 2', 'odds', 'default', 'long', NULL, NULL, 'completed', NULL, '{"id":"turn 2","app":"odds","user":"default","session_id":"long","agent":"odds","created_at":1798720621.2686906,"updated_at":1798720622.1740704,"started_at":1798720621.2740064,"childless_at":1798720621.2740064,"turn":3,"overtaken":[],"status":"completed","text":"Ok.","usage":{"type":"Usage","model_calls":2},"seconds":0.8999478816986084,"last_seq":106,"lease":30.0,"seen_at":1483360622.1735728,"progress":3}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (7, 'turn 0', 'odds', 'default', 'long', NULL, NULL, 'completed', NULL, '{"id":"turn 0","app":"odds","user":"default","session_id":"long","agent":"odds","created_at":1798720621.1213064,"updated_at":1798720621.1700757,"started_at":1798720621.1288466,"childless_at":1798720621.1288466,"turn":1,"overtaken":[],"status":"completed","text":"Ok.","usage":{"type":"Usage","model_calls":1},"seconds":0.04120469093322754,"last_seq":4,"lease":30.0,"seen_at":1483360621.1696196,"progress":1}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (10, 'turn 1', 'odds', 'default', 'long', NULL, NULL, 'completed', NULL, '{"id":"turn 1","app":"odds","user":"default","session_id":"long","agent":"odds","created_at":1798720621.1852202,"updated_at":1798720621.2452314,"started_at":1798720621.1967204,"childless_at":1798720621.1967204,"turn":2,"overtaken":[],"status":"completed","text":"Ok.","usage":{"type":"Usage","model_calls":2},"seconds":0.04850125312805176,"last_seq":4,"lease":30.0,"seen_at":1483360621.2447689,"progress":1}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (118, 'turn 3', 'odds', 'default', 'long', NULL, NULL, 'completed', NULL, '{"id":"turn 3","app":"odds","user":"default","session_id":"long","agent":"odds","created_at":1798720622.1854274,"updated_at":1798720622.202608,"started_at":1798720622.1873164,"childless_at":1798720622.1873164,"turn":4,"overtaken":[],"checkpoint":{"runs":["turn 0","turn 1","turn 2"],"messages":[[0,1],[0,3],[1,1],[1,3],[2,1],[2,3],[2,104],[2,105]],"state":[[2,2,0]],"agent":"odds","speaker":"odds","tokens":null,"notes":[[0,2],[1,2],[2,2]],"stand_ins":[["odds",0,null,true]]},"status":"completed","text":"Ok.","usage":{"type":"Usage","model_calls":1},"seconds":0.015207290649414062,"last_seq":4,"lease":30.0,"seen_at":1483360622.2021592,"progress":1}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (131, 'cached', 'odds', 'default', 'cached', NULL, NULL, 'completed', NULL, '{"id":"cached","app":"odds","user":"default","session_id":"cached","agent":"odds","created_at":1798720622.2853582,"updated_at":1798720622.3095207,"started_at":1798720622.287456,"childless_at":1798720622.287456,"turn":1,"overtaken":[],"status":"completed","text":"from a hook","usage":{"type":"Usage","model_calls":1},"seconds":0.021973371505737305,"last_seq":6,"lease":30.0,"seen_at":1483360622.3090577,"progress":2}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (126, 'cached_job', 'odds', 'default', 'cached_job', NULL, NULL, 'completed', NULL, '{"id":"cached_job","app":"odds","user":"default","session_id":"cached_job","agent":"odds","created_at":1798720622.2451272,"updated_at":1798720622.273727,"started_at":1798720622.2470152,"childless_at":1798720622.2470152,"turn":1,"overtaken":[],"status":"completed","text":"Ok.","usage":{"type":"Usage","model_calls":3},"seconds":0.026607751846313477,"last_seq":8,"lease":30.0,"seen_at":1483360622.2732508,"progress":4}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (147, 'looped', 'loop', 'default', 'looped', NULL, NULL, 'completed', NULL, '{"id":"looped","app":"loop","user":"default","session_id":"looped","agent":"loop","created_at":1798720622.5210693,"updated_at":1798720622.565792,"started_at":1798720622.5241046,"childless_at":1798720622.5241046,"turn":1,"overtaken":[],"status":"completed","usage":{"type":"Usage","model_calls":1},"seconds":0.04159188270568848,"last_seq":7,"lease":30.0,"seen_at":1483360622.565304,"progress":2}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (136, 'asked twice', 'odds', 'default', 'asked twice', NULL, NULL, 'completed', NULL, '{"id":"asked twice","app":"odds","user":"default","session_id":"asked twice","agent":"odds","created_at":1798720622.3190475,"updated_at":1798720622.4887211,"started_at":1798720622.4473143,"childless_at":1798720622.4473143,"turn":1,"overtaken":[],"status":"completed","text":"Ok.","usage":{"type":"Usage","model_calls":2},"seconds":0.10877346992492676,"last_seq":12,"lease":30.0,"seen_at":1483360622.488203,"progress":3}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (153, 'imported', 'odds', 'ann', 'i', NULL, NULL, 'aborted', 'Abort', '{"id":"imported","app":"odds","user":"ann","session_id":"i","agent":"odds","created_at":1798720622.5735128,"updated_at":1798720622.5735128,"turn":1,"overtaken":[],"status":"aborted","reason":{"type":"Abort","message":"it was unfinished when it was imported"},"usage":{"type":"Usage","input_tokens":7,"model_calls":1},"last_seq":3,"progress":1}');
INSERT INTO trioagent.runs OVERRIDING SYSTEM VALUE VALUES (154, 'behind', 'odds', 'default', 's', NULL, NULL, 'detached', 'Detach', '{"id":"behind","app":"odds","user":"default","session_id":"s","agent":"odds","created_at":1798720622.5887728,"updated_at":1798720622.6244955,"started_at":1798720622.6178946,"childless_at":1798720622.6178946,"waits_since":1798720622.617446,"busy":"queue","status":"detached","reason":{"type":"Detach"},"last_seq":3,"lease":30.0,"seen_at":1483360622.6240976}');

INSERT INTO trioagent.store_format VALUES (1);

SELECT pg_catalog.setval('trioagent.calls_position_seq', 19, true);

SELECT pg_catalog.setval('trioagent.runs_position_seq', 157, true);

ALTER TABLE ONLY trioagent.calls
    ADD CONSTRAINT calls_pkey PRIMARY KEY ("position");

ALTER TABLE ONLY trioagent.calls
    ADD CONSTRAINT calls_run_id_call_id_key UNIQUE (run_id, call_id);

ALTER TABLE ONLY trioagent.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (run_id, seq);

ALTER TABLE ONLY trioagent.holders
    ADD CONSTRAINT holders_pkey PRIMARY KEY (id);

ALTER TABLE ONLY trioagent.runs
    ADD CONSTRAINT runs_id_key UNIQUE (id);

ALTER TABLE ONLY trioagent.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY ("position");

ALTER TABLE ONLY trioagent.shared_state
    ADD CONSTRAINT shared_state_pkey PRIMARY KEY (app, user_id, name);

CREATE INDEX runs_by_app ON trioagent.runs USING btree (app, "position");

CREATE INDEX runs_by_parent ON trioagent.runs USING btree (parent_id, "position") WHERE (parent_id IS NOT NULL);

CREATE INDEX runs_by_reason ON trioagent.runs USING btree (reason, ((status || ''::text)), "position") WHERE (reason IS NOT NULL);

CREATE INDEX runs_by_session ON trioagent.runs USING btree (session_id, user_id, "position");

CREATE INDEX runs_by_status ON trioagent.runs USING btree (status, "position");

CREATE INDEX runs_by_user ON trioagent.runs USING btree (user_id, "position");
